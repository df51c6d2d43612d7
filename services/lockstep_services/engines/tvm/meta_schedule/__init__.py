"""Tunes with MetaSchedule, TVM's own tuner, and applies its databases."""
