"""Tests that start no process and open no connection. The folders mirror the source."""
