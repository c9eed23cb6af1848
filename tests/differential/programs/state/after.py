from settings import SCALE


def scale():
    return SCALE
