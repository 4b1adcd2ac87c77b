"""The `models` suite. Importing its modules does not import transformers."""
