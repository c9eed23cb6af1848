"""`remote.VectorEnv`: Gymnasium's vector environment, on actors.

Start with `vector_env.py`. Only `optional.py` can be imported without Gymnasium.
"""
