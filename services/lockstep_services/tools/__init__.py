"""These transforms turn one artifact into another, and time nothing."""
