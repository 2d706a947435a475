"""The compiled engine. It operates on graphs and scores, and is independent of applications and file formats."""
