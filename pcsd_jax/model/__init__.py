"""The language model: its shape, layers, attention, log-probs, weights and tokenizer."""
