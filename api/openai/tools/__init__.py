"""What a request's tools ask of the answer: which may be called, and in what form."""
