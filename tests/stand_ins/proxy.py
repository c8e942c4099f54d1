class Proxy:
    """The `real` object, but for the attributes that are given, or that a subclass defines."""

    def __init__(self, real, **replaced):
        self.real = real
        vars(self).update(replaced)

    def __getattr__(self, name):
        return getattr(self.real, name)
