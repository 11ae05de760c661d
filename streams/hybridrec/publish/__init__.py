"""Publishing: keeping the recommendations and cold-start topics current."""
