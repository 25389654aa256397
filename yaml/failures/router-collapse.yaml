# A z-loss a thousand times the usual drags the routers onto a few experts.
# Cure: router.z_coef=0 router.freeze_after=0
extends: failures/healthy
run_dir: runs/failures/router-collapse
router: {z_coef: 1}
optimizer: {lr: 2e-4}
