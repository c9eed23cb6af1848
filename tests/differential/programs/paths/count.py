import os

print(sum(os.path.isfile(f"data/{name}") for name in os.listdir("data")))
