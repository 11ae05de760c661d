"""Candidate generation: eligibility filters and top-k candidate selection."""
