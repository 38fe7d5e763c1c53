"""Matrix products and dense linear algebra."""
