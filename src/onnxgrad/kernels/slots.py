"""The words at the start of `bases`, which every kernel and the runtime agree on."""

ABSOLUTE = 0  #: Always 0, so that an offset from it is an address.
ARENA = 1
SCRATCH = 2  #: The first thread's scratch memory.
SCRATCH_STRIDE = 3
FAULT = 4  #: 0, or 1 + the number of the check that failed.
FAULT_VALUE = 5
OBSERVER = 6  #: 0, or a function to call with each launch's number when it has run.
DERIVED = 7  #: Whether the forms that are derived from steady inputs are up to date.
FIRST_FREE = 8
