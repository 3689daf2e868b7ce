"""The lightning indexer of sparse attention: its logits, its top-k and its cache."""
