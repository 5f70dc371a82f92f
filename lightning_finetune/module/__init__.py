"""FineTuneModule, the LightningModule for any model, and what only it needs."""
