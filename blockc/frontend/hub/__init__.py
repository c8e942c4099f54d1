"""Models as they are published: their files in a folder or on Hugging Face, and their tokenizers."""
