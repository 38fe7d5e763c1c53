"""Computing only the places of an axis that some output reads."""
