"""Holds a model as a graph of simple operators, and decides which of them share a kernel. None of it needs TVM."""
