"""Reads the Relax module that TVM's importer makes into Lockstep's graph."""
