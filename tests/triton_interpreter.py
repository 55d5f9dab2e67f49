"""Makes Triton's interpreter quick, and stricter, for machines with no GPU."""

from dataclasses import replace
from types import SimpleNamespace

from triton.runtime import interpreter

tl = interpreter.tl


def install():
    _patch_the_language_once()
    _remember_types()
    # This would repeat all integer arithmetic in 64 bits, for assertions that are never made.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _checked_multiple_of(pointer, alignment):
    """The interpreter ignores this hint, which a GPU would fault on if it were untrue."""
    assert not (pointer.handle.data % alignment).any(), "multiple_of is untrue"
    return pointer


def _patch_the_language_once():
    """The interpreter would patch all of `tl` anew at each call of a jit function."""
    for language in (tl, tl.core):
        interpreter._patch_lang(SimpleNamespace(__globals__={"tl": language}))
    tl.multiple_of = _checked_multiple_of
    unchanged = SimpleNamespace(restore=lambda: None)
    interpreter._patch_lang = lambda function: unchanged


def _remember_types():
    """Half of the interpreter's time would go into building the same few types again."""
    types, tensors, dtypes = {}, {}, {}
    make_type, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    find_dtype = interpreter._get_np_dtype

    def type_init(self, element_ty, shape):
        if (key := (element_ty.name, *map(int, shape))) not in types:
            make_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def tensor_init(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    def numpy_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = find_dtype(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__ = type_init, tensor_init
    interpreter._get_np_dtype = numpy_dtype
