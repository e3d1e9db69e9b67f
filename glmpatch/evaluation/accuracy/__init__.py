"""`glmpatch accuracy`: a task of lm-evaluation-harness, on stock and on glmpatch."""
