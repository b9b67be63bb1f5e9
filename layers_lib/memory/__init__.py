"""Training in less memory, with the same gradients.

Each backend's `recomputation` has the two ways to give up activations: `call_recomputed`, which
runs a block again, and `reversibly`, which also recovers the block's inputs. The files here decide
where to use them:

- `function` and `wrapper`: around one function or layer.
- `stack`: in the segments that `_plan` chooses. `model`: between the cut points of a graph.
- `reversible`: between the blocks whose inputs it stores.
"""
