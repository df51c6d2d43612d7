"""Times a language model's greedy decoding."""
