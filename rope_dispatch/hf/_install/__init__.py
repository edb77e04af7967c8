"""Gives a module or an attention processor the subclass that runs its rewritten methods."""
