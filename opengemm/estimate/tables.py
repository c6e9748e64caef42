"""The GPUs that have a table."""

from opengemm.estimate.rates import Power, SmRates, Table, Unit

H200 = Table("H200", "not fitted", (132,132,117,120,110,102,105,120), 1.98, Power(0.35,0.33,0.1,0.1), 4.55, 3.9, 4000, 2500, 20e6, 1.5,0.6,1.0,0.05,
  SmRates(Unit(4,1),Unit(6,2),Unit(4.5,2),Unit(4.5,2),Unit(18,8),Unit(6,2),Unit(18,8),Unit(8,2),Unit(50,12),Unit(120,30),Unit(33,6.4),Unit(24,8),
  12,15,40,170,25,200,20,600,23,4,32,260,650,200,64,32,1,2,400,10,20,1,200,100,0.5,0.5,13,70,70,16,8,30,2,50,500))

def table_for(arch: str) -> Table:
    return H200
