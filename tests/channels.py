"""Opens gRPC channels whose calls all carry the tests' token."""

import os

import grpc


class _WithToken(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    def _intercept(self, continuation, details, request):
        metadata = [("authorization", f"Bearer {os.environ['LOCKSTEP_TOKEN']}")]
        return continuation(details._replace(metadata=metadata), request)

    intercept_unary_unary = intercept_unary_stream = intercept_stream_unary = intercept_stream_stream = _intercept


def bare_channel_to(address):
    return grpc.insecure_channel(address.removeprefix("grpc://"), [("grpc.enable_http_proxy", 0)])


def channel_to(address):
    return grpc.intercept_channel(bare_channel_to(address), _WithToken())
