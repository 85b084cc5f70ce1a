"""One adapter for each framework. No other part of the worker imports a framework."""
