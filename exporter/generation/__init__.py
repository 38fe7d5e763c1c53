"""Text from exported models."""
