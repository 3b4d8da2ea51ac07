"""Errors meant for a person. Each message is one sentence that ends in the remedy."""


class GrantgateError(Exception):
    """Base of every error that the command line prints without a traceback."""


class InputError(GrantgateError):
    """A file, argument or setting is wrong. Nothing was changed."""


class StoreError(GrantgateError):
    """A store or a local database failed in a way that trying again will not mend."""


class StoreUnavailable(StoreError):
    """The store cannot be reached now; a later attempt may work."""


class RecordError(GrantgateError):
    """The journal could not be written."""
