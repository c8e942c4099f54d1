"""Token layouts and attention patterns, which every attention kernel runs on."""
