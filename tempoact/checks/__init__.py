"""Trials of a model on its examples, for `tempoact check` and for a starting worker."""
