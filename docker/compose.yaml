# Keeps the five services running for other clients. `make up` builds the images and starts them.
x-service: &service
  environment:
    LOCKSTEP_TOKEN: ${LOCKSTEP_TOKEN:?set LOCKSTEP_TOKEN to a secret that clients will send}
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  volumes: [/tmp, "cache:/cache"]
  restart: unless-stopped

services:
  onnxruntime:
    <<: *service
    image: lockstep-onnxruntime:latest
    ports: ["127.0.0.1:${LOCKSTEP_ONNXRUNTIME_PORT:-50051}:50051"]
  pytorch:
    <<: *service
    image: lockstep-pytorch:latest
    ports: ["127.0.0.1:${LOCKSTEP_PYTORCH_PORT:-50052}:50051"]
  tvm:
    <<: *service
    image: lockstep-tvm:latest
    ports: ["127.0.0.1:${LOCKSTEP_TVM_PORT:-50053}:50051"]
  tvm-lockstep:
    <<: *service
    image: lockstep-tvm-lockstep:latest
    ports: ["127.0.0.1:${LOCKSTEP_TVM_LOCKSTEP_PORT:-50055}:50051"]
  megengine:
    <<: *service
    image: lockstep-megengine:latest
    ports: ["127.0.0.1:${LOCKSTEP_MEGENGINE_PORT:-50054}:50051"]

volumes:
  cache:
