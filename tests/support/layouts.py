"""Layouts of two and four ranks, by their tensor (TP), pipeline (PP), context (CP) and expert (EP) parallelism."""

from moerl.runtime.job import Layout

TP, PP = Layout(2, 1, tensor=2), Layout(2, 1, pipeline=2)
TP_EP, PP_EP, TP_PP = Layout(4, 2, tensor=2), Layout(4, 2, pipeline=2), Layout(4, 2, 2, 2)
CP, CP_EP = Layout(2, 1, context=2), Layout(2, 2, context=2)
CP_DP, CP_TP, CP_PP = Layout(4, 4, context=2), Layout(4, 2, tensor=2, context=2), Layout(4, 2, pipeline=2, context=2)
