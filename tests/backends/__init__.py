"""What is particular to one backend or to builds, and needs no accelerator."""
