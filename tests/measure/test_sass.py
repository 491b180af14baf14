from polykernel.measure.check.sass import unwritten_registers

# From what ptxas 12.8 made of `key_gradients`, which then gave wrong gradients on an H200.
SASS = """
        /*03d0*/                   ULDC.64 UR38, c[0x0][0x208] ;
        /*04c0*/                   UMOV UR36, 0x400 ;
        /*1ab0*/                   UIADD3 UR4, UR36, 0x2000, URZ ;
        /*1b10*/                   UIADD3 UR26, UP0, {}, 0x20, URZ ;
        /*1bb0*/                   HGMMA.64x16x16.F32.BF16 R24, gdesc[UR24].tnspA.tnspB, R24 ;
"""


def test_a_register_that_nothing_writes():
    assert unwritten_registers(SASS.format("UR37")) == ["UR37"]
    assert unwritten_registers(SASS.format("UR4")) == unwritten_registers(SASS.format("UR39")) == []
