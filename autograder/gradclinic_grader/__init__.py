"""The teacher's side of Autograd Clinic, on nbgrader. Use it through `gradclinic-grader`."""
