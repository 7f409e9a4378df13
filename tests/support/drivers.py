"""Getting in between the library and a provider's drivers."""

import functools


class Wrapped:
    def __init__(self, inner):
        self._inner = inner

    def __getattr__(self, name):
        return getattr(self._inner, name)


def intercept(provider, **wrappers):
    """Have each named method of the drivers call `wrapper(method, node, ...)` instead."""
    make = provider.driver

    def driver(node):
        inner = make(node)
        wrapped = Wrapped(inner)
        for name, wrapper in wrappers.items():
            setattr(wrapped, name, functools.partial(wrapper, getattr(inner, name), node))
        return wrapped

    provider.driver = driver
    return provider


def altering(provider, change):
    """Pass each look at a node through `change(node, state)`."""

    async def observe(method, node, **options):
        return change(node, await method(**options))

    return intercept(provider, observe=observe)


def model_of(fake, name, cluster="demo"):
    (model,) = (each for each in fake._world.nodes(cluster) if each.name == name)
    return model
