"""What a run has done so far, as far as its later calls are judged by it."""
