from gradclinic.checking.judging import judge


def test_the_picture_of_an_overwritten_tensor_shows_nothing_freed_by_the_check():
    def attend(scores, values, dropped):
        weights = scores.softmax(dim=-1)
        weights[dropped] = 0.0
        return weights @ values

    shown = repr(judge("inplace-mask", attend).picture)
    assert "overwritten" in shown
    assert "freed" not in shown
