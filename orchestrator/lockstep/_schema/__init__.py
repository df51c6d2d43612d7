"""Defines the formats that Lockstep stores, and what can be read off them."""
