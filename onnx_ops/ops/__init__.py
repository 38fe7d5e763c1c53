"""One module per op family. The registry imports them all."""
