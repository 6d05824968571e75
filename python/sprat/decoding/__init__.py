"""Makes the steps of transformers' `generate` fast."""
