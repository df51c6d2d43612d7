# Lockstep builds with this file; `lockstep backends --build` does it ahead of time.
# The environments are installed on the host and arrive under root/, so nothing here needs a network.
ARG BASE_IMAGE=debian:bookworm-slim

# In a complete image, this is applied once for the service's environment and once for the engine's.
FROM ${BASE_IMAGE} AS layer
LABEL dev.lockstep=image
COPY root/ /

# Applied last, for Lockstep's own code.
FROM layer AS service
USER 10001:10001
# A user's own image may bring a check that would run beside the timed calls.
HEALTHCHECK NONE
ENTRYPOINT ["/opt/lockstep/serve"]
