"""What the tests share: the oracle, the harness that holds a call to it, and stand-ins for absent hardware."""
