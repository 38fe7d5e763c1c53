"""A decoder as a server runs it: lengths in place of a mask, a cache updated in place, the last token's logits."""
