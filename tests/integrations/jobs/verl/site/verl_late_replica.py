"""Has the last of verl's separate replicas join after an update of the others."""

from after_import import after_import


@after_import("verl.trainer.ppo.v1.trainer_separate_async")
def _update_without_it_first(module):
    stock = module.PPOTrainerSeparateAsync.on_init_end

    def on_init_end(trainer):
        manager = trainer.standalone_checkpoint_manager
        late = manager.replicas[-1:]
        manager.remove_replicas(late)
        manager.update_weights(trainer.global_steps)
        manager.add_replicas(late)
        stock(trainer)

    module.PPOTrainerSeparateAsync.on_init_end = on_init_end
