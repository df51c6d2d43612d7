"""Compiles and tunes with a TVM that still has Relay, in the way that its own users do."""
