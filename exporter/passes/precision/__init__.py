"""Mixed precision: a float32 graph in float16 or bfloat16, wherever that is safe. `narrowing.py` has the steps."""
