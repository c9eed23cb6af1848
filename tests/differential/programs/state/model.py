def width():
    return 1
