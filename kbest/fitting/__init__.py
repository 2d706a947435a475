"""Training: Baum-Welch, Viterbi training and conditional maximum likelihood."""

from kbest.fitting.result import Fit
from kbest.fitting.training import METHODS, FitOptions, fit

__all__ = ["METHODS", "Fit", "FitOptions", "fit"]
