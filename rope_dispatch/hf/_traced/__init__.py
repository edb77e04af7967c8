"""What Dynamo traces in a patched method.

The model's own norms and rotation are traced too, and the compiler drops them as unused. So a graph has each guard
that it would have without the patch, and any change to the model that would recompile it still does.
"""
