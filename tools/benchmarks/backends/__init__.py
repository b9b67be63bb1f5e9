"""Our layers beside their peers, on the backend that `KERAS_BACKEND` names."""
