"""What comes after training: evaluation, comparison and looking inside."""
