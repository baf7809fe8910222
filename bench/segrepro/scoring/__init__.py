"""Scores predicted masks against the truth, without torch."""
